foreach device : ['shm', 'udp']
  test(
    f'OpenSHMEM over @device@',
    with_prefix,
    args: ['SRD_SOS', files('run')],
    env: client_env[device],
    kwargs: client_test + {'suite': 'extended', 'timeout': 1800},
  )
endforeach
