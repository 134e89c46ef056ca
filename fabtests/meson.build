subdir('mpi')
subdir('upstream')
