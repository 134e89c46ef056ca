subdir('mpi')
subdir('upstream')
subdir('behaviour')
subdir('examples')
