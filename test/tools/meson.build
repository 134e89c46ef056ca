stat_job = executable(
  'stat-job',
  'job.cpp',
  dependencies: [core, tool_common],
  override_options: ['optimization=0'],
)
foreach name : ['info', 'path', 'stat']
  test(
    'srd-' + (name == 'path' ? 'info path' : name),
    find_program('./' + name),
    env: {'SRD_BUILD': meson.project_build_root()},
    depends: [provider, srd_info, srd_stat, stat_job],
    suite: name == 'path' ? 'extended' : 'tools',
    timeout: 300,
  )
endforeach
if efa_found and not is_disabler(efasim)
  test('srd-info self-test', find_program('./self-test'), args: [srd_info, efasim], suite: 'tools', timeout: 120)
else
  test('srd-info self-test', skip, args: 'built without libibverbs-dev', suite: 'tools')
endif
