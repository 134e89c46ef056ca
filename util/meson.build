subdir('common')
subdir('lib')
executable('missing-ah', 'missing_ah.cpp', dependencies: libfabric) # for util/demo
subdir('srd-bench')
subdir('srd-info')
subdir('srd-stat')
subdir('efasim')
