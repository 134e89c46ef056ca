project(
  'srd',
  'c', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['buildtype=release', 'b_ndebug=if-release', 'c_std=c11', 'cpp_std=c++20', 'warning_level=2'],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
  cpp.get_supported_arguments('-Wconversion', '-Wno-sign-conversion', '-Wno-missing-field-initializers'),
  '-DSRD_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

libfabric = dependency('libfabric', version: '>=1.17', include_type: 'system')
threads = dependency('threads')
public_include = include_directories('include')

subdir('prov')
subdir('util')

# Catch2 3 brings its own main(); with Catch2 2 we compile one.
catch2 = dependency('catch2-with-main', required: false)
if not catch2.found()
  catch2 = dependency('catch2', required: get_option('tests'))
endif
if catch2.found() and not get_option('tests').disabled()
  subdir('test')
  subdir('fabtests')
endif
