# These two files are mostly library templates and run once, so optimising them only slows the build.
srd_bench_text = static_library(
  'srd-bench-text',
  'json.cpp',
  'options.cpp',
  dependencies: [libfabric, tool_common],
  override_options: ['optimization=0'],
)

# The unit tests pin memory with this too.
io_uring_registrar = declare_dependency(
  link_with: static_library('io-uring-registrar', 'io_uring_registrar.cpp', dependencies: core),
  include_directories: include_directories('.'),
  dependencies: core,
)

srd_bench = executable(
  'srd-bench',
  'compare.cpp',
  'control_socket.cpp',
  'distance.cpp',
  'fabric.cpp',
  'job.cpp',
  'limits.cpp',
  'main.cpp',
  'measure.cpp',
  'namespaces.cpp',
  'payload.cpp',
  'plot.cpp',
  'registration.cpp',
  'rows.cpp',
  'supervisor.cpp',
  'table.cpp',
  'tcp.cpp',
  'testbed.cpp',
  'threads.cpp',
  'transfers.cpp',
  'ucx.cpp',
  dependencies: [libfabric, io_uring_registrar, threads, tool_common],
  link_with: srd_bench_text,
  install: true,
)

install_man('../../docs/man/srd-bench.1')

# Function, not speed. Both sides spin, so these run one at a time.
briefly = ['--seconds', '0.01', '--timeout', '30']
refusal = find_program('check-refusal')
srd_bench_tests = {
  'latency': [srd_bench, 'latency', '--size', '0,1,65,64K', briefly],
  'rate': [srd_bench, 'rate', '--json', briefly],
  'bandwidth': [srd_bench, 'bandwidth', '--size', '4097,1MiB', briefly],
  'write': [srd_bench, 'write', '--size', '8,1MiB', briefly],
  'read': [srd_bench, 'read', '--size', '8,1MiB', briefly],
  'fetch-add': [srd_bench, 'fetch-add', briefly],
  'write-latency': [srd_bench, 'write-latency', briefly],
  'cold': [srd_bench, 'read', '--cold', '--size', '100001', briefly],
  'mapped heap': [srd_bench, 'compare', '--only', 'mapped heap', '--rounds', '1', briefly],
  'register': [find_program('check-register'), srd_bench],
  'crowded': [srd_bench, 'latency', '--posted-tags', '100', '--idle-peers', '3', '--thread-safe', briefly],
  'compare': [srd_bench, 'compare', '--quick', '--limits', '--rounds', '1', '--providers', 'srd,shm,absent', briefly],
  'server': [find_program('check-server'), srd_bench, 'latency', briefly],
  'loss': [find_program('check-namespaces'), srd_bench, 'bandwidth', '--size', '16K', '--loss', '1%', briefly],
  'sweep, plot and hostile text': [find_program('check-reports'), srd_bench],
  'threads': [find_program('check-threads'), srd_bench],
  'baseline': [find_program('check-baseline'), srd_bench],
  'limits between namespaces': [find_program('check-limits'), srd_bench],
  'UCX': [find_program('check-ucx'), srd_bench],
  'MTU with a leading zero': [refusal, '2', srd_bench, 'rate', '--namespaces', '--mtu', '070000'],
  'absent UCX': [refusal, '2', srd_bench, 'compare', '--ucx', '/no/such/program'],
  'unwritable plot': [refusal, '1', srd_bench, 'compare', '--size', '8', '--plot', '/no/such/folder/plot.svg'],
  'unknown flag': [refusal, '2', srd_bench, 'latency', '--no-such-flag'],
  'no such row': [refusal, '2', srd_bench, 'compare', '--only', 'latency,none'],
  'bad size': [refusal, '2', srd_bench, 'rate', '--size', '64Q'],
  'register nothing': [refusal, '2', srd_bench, 'register', '--size', '0'],
  'loss without namespaces': [refusal, '2', srd_bench, 'rate', '--loss', '1%'],
  'threads between hosts': [refusal, '2', srd_bench, 'compare', '--threads', '2', '--namespaces'],
  'absent baseline': [refusal, '2', srd_bench, 'compare', '--baseline', '/no/such/folder'],
  'absent provider': [refusal, '3', srd_bench, 'latency', '--provider', 'absent'],
}

foreach name, command : srd_bench_tests
  arguments = []
  foreach index : range(1, command.length())
    arguments += command[index]
  endforeach
  test(
    'srd-bench ' + name,
    command[0],
    args: arguments,
    env: {'FI_PROVIDER_PATH': provider_dir},
    suite: name == 'UCX' ? 'extended' : 'tools',
    is_parallel: false,
    timeout: 120,
  )
endforeach
