# The fuzzer shares the provider's objects with the other sanitized tests, so all of them must be instrumented.
# Other builds only declare it, for clang-tidy.
fuzzing = '-fsanitize=fuzzer-no-link' in get_option('cpp_args') and 'address' in get_option('b_sanitize').split(',')

fuzzes_efa = efa_found and not is_disabler(efasim)
fuzzer = executable(
  'srd-fuzz',
  '../../prov/api/address_format.cpp',
  'datagrams.cpp',
  'main.cpp',
  'protocol.cpp',
  'shared_memory.cpp',
  'text.cpp',
  fuzzes_efa ? ['efa_packets.cpp'] : [],
  cpp_args: fuzzes_efa ? ['-DSRD_FUZZ_EFA'] : [],
  link_args: '-fsanitize=fuzzer',
  include_directories: test_include,
  dependencies: [core, verbs],
  build_by_default: fuzzing,
)
if not fuzzing
  subdir_done()
endif

# Each target's number of inputs, which takes about two seconds.
foreach target, runs : {
  'datagrams': 800,
  'protocol': 500,
  'rings': 10000,
  'greetings': 1000,
  'addresses': 20000,
  'settings': 50000,
  'efa': 200,
}
  arguments = [f'--target=@target@', f'-runs=@runs@', '-seed=1', '-len_control=0', '-max_len=512', '-verbosity=0']
  arguments += ['-entropic=0', '-print_funcs=0', '-dict=' + meson.current_source_dir() / 'words.dict']
  if target != 'efa'
    test('fuzz ' + target, fuzzer, args: arguments, suite: 'fuzz', timeout: 120)
  elif fuzzes_efa
    test('fuzz efa', efasim, args: ['--', fuzzer, arguments], suite: 'fuzz', timeout: 120)
  endif
endforeach
