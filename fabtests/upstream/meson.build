# libfabric's own tools.
tool_tests = {'fi_info': ['info', [], client_env['shm']]}
foreach device, env : client_env
  foreach args : [['rdm', 'msg'], ['rdm', 'tagged'], ['dgram', 'msg'], ['msg', 'msg']]
    tool_tests += {'fi_pingpong @0@ over @1@'.format(' '.join(args), device): ['pingpong', args, env]}
  endforeach
endforeach

foreach name, run : tool_tests
  script = files(run[0])
  test(name, find_program(script), args: run[1], env: run[2], kwargs: client_test)
  test(
    f'@name@ with a newer libfabric',
    with_prefix,
    args: ['SRD_LIBFABRIC', script, run[1]],
    env: run[2],
    kwargs: client_test,
  )
endforeach

foreach device, env : client_env
  test(
    f'fabtests over @device@',
    with_prefix,
    args: ['SRD_FABTESTS', files('run'), 'quick'],
    env: env,
    kwargs: client_test + {'suite': 'extended', 'timeout': 900},
  )
endforeach
