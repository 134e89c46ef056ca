subdir('mpi')
subdir('upstream')
subdir('behaviour')
