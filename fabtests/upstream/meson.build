# libfabric's own tools. Upstream's fabtests take too long to be among the tests; see ./run.
tool_tests = {'fi_info': ['info', [], client_env['shm']]}
foreach device, env : client_env
  foreach args : [['rdm', 'msg'], ['rdm', 'tagged'], ['dgram', 'msg']]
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
