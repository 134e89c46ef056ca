# The scripts build these with each MPI that they try. This is for the warnings and the linters.
mpi = dependency('ompi-c', required: false, include_type: 'system')
if mpi.found()
  executable('mpi-check', 'check.c', dependencies: mpi)
  executable('mpi-pingpong', 'pingpong.c', dependencies: mpi)
  executable('mpi-threads', 'threads.c', dependencies: [mpi, threads])
endif

mpi_run = find_program('./run')
mpi_tests = {
  'hpcc': [find_program('./hpcc'), []],
  'system Open MPI': [mpi_run, ['mtl']],
  'system Open MPI on one host': [find_program('./one-host'), []],
  'Open MPI 5 mtl': [with_prefix, ['SRD_OPENMPI5', files('run'), 'mtl']],
  'Open MPI 5 btl': [with_prefix, ['SRD_OPENMPI5', files('run'), 'btl']],
  'MPICH 5': [with_prefix, ['SRD_MPICH5', files('run'), 'mpich']],
  'Open MPI 5 threads': [with_prefix, ['SRD_OPENMPI5', files('threads'), 'btl']],
  'MPICH 5 threads': [with_prefix, ['SRD_MPICH5', files('threads'), 'mpich']],
}
foreach name, command : mpi_tests
  foreach device, env : client_env
    test(f'@name@ over @device@', command[0], args: command[1], env: env, kwargs: client_test)
  endforeach
endforeach
