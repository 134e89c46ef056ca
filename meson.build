project(
  'srd',
  'c', 'cpp',
  version: '0.1.0',
  meson_version: '>=0.58',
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
libdl = cpp.find_library('dl', required: false)
public_include = include_directories('include')

subdir('prov')
tool_libraries = [
  dependency('CLI11', include_type: 'system', required: get_option('tools')),
  dependency('nlohmann_json', include_type: 'system', required: get_option('tools')),
]
has_tools = tool_libraries[0].found() and tool_libraries[1].found()
if has_tools
  subdir('util')
endif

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
assert(has_tools or not get_option('tests').enabled(), 'the tests need the tools, and so CLI11 and nlohmann-json')
if has_tools and catch2.found() and not get_option('tests').disabled()
  subdir('test')
  subdir('fabtests')
endif
