in_manual_suite = {
  'suite': 'manual',
  'env': {'FI_PROVIDER_PATH': provider_dir, 'SRD_BUILD': meson.project_build_root()},
  'depends': [provider, srd_bench],
  'timeout': 200,
}
test('manual tables', find_program('./tables'), kwargs: in_manual_suite)
test('manual links', find_program('./links'), kwargs: in_manual_suite)
test('installed', find_program('./installed'), is_parallel: false, kwargs: in_manual_suite + {'depends': [provider, srd_info, srd_stat, srd_bench, efasim]})
test(
  'manual commands',
  find_program('./commands'),
  is_parallel: false,
  kwargs: in_manual_suite + {'suite': 'extended', 'timeout': 900},
)
