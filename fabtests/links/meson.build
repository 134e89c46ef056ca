foreach wire : ['0', '1']
  test(
    'Open MPI with link @0@ of two cut'.format(wire),
    find_program('./cut'),
    args: wire,
    env: client_env['udp'],
    kwargs: client_test,
  )
endforeach
