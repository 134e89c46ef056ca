project(
  'srd',
  'c', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: [
    'buildtype=release',
    'b_ndebug=if-release',
    'c_std=c11',
    'cpp_std=c++20',
    'unity_size=1000',
    'warning_level=2',
  ],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
  cpp.get_supported_arguments('-Wconversion', '-Wno-sign-conversion', '-Wno-missing-field-initializers'),
  '-DSRD_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

# With -Dunity=on each target is one translation unit. GCC then takes our sources for headers.
unity = get_option('unity') == 'on'
if unity
  add_project_arguments(cpp.get_supported_arguments('-Wno-subobject-linkage'), language: 'cpp')
endif

libfabric = dependency('libfabric', version: '>=1.17', include_type: 'system')
if libfabric.get_variable('prefix') != '/usr' and not meson.is_cross_build()
  # Installed programs keep to this libfabric. Without the slash, Meson would remove the entry as its own.
  add_project_link_arguments('-Wl,-rpath,@0@/'.format(libfabric.get_variable('libdir')), language: ['c', 'cpp'])
endif
threads = dependency('threads')
public_include = include_directories('include')

subdir('prov')
subdir('util')

install_man('docs/man/fi_srd.7')
import('pkgconfig').generate(
  name: 'srd',
  description: 'Extensions of the srd provider for libfabric',
  requires: 'libfabric',
  variables: {'providerdir': '${prefix}' / get_option('libdir') / 'libfabric'},
)

catch2 = dependency('catch2-with-main', required: false)
if not catch2.found()
  catch2 = dependency('catch2', required: get_option('tests'))
endif
if catch2.found() and not get_option('tests').disabled()
  subdir('test')
  subdir('fabtests')
endif
