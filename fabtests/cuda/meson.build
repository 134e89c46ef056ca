# A substitute for CUDA's driver and runtime, whose device memory faults when it is touched directly.
# A test gets it by having cuda_substitute_dir in LD_LIBRARY_PATH, or by linking to cuda_substitute_dep.
cuda_substitute_dir = meson.current_build_dir()
cuda_driver = shared_library(
  'cuda',
  'context.cpp',
  'faults.cpp',
  'memory.cpp',
  soversion: '1',
  cpp_args: cpp.get_supported_arguments('-fno-sanitize=function'), # callers declare CUDA's types for themselves
  dependencies: threads,
)
cuda_runtime = shared_library(
  'cudart',
  'runtime.cpp',
  soversion: '13',
  link_with: cuda_driver,
  link_args: '-Wl,--default-symver', # programs built with the real one ask for symbols of this version
  dependencies: libdl,
)
cuda_substitute = [cuda_driver, cuda_runtime]
cuda_substitute_dep = declare_dependency(link_with: cuda_driver, include_directories: '.')
