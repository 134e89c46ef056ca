instructions = executable('srd-instructions', 'main.cpp', dependencies: libfabric, override_options: ['optimization=2'])

bounds_hold = (
  cpp.get_id() == 'gcc' and cpp.version().startswith('12.') and host_machine.cpu_family() == 'x86_64'
  and get_option('buildtype') == 'release' and get_option('b_ndebug') != 'false'
  and get_option('b_sanitize') == 'none' and not get_option('b_coverage') and get_option('cpp_args') == []
)
test(
  'instructions',
  bounds_hold ? find_program('./count') : skip,
  args: bounds_hold ? provider_dir : 'its bounds are for a release build by GCC 12 for x86-64',
  env: {'SRD_BUILD': meson.project_build_root()},
  depends: [provider, instructions],
  suite: 'costs',
  timeout: 120,
)
