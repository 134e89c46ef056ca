test_include = include_directories('.')
if catch2.version().version_compare('>=3')
  catch = declare_dependency(
    dependencies: catch2,
    compile_args: '-DSRD_CATCH2_V3',
    include_directories: test_include,
  )
else
  catch_main = static_library(
    'catch-main',
    'support/catch_main.cpp',
    dependencies: catch2,
    override_options: ['optimization=0', 'debug=false'],
  )
  catch = declare_dependency(dependencies: catch2, link_with: catch_main, include_directories: test_include)
endif
