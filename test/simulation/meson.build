srd_simulate = executable(
  'srd-simulate',
  can_replace_new ? 'allocation.cpp' : [],
  'history.cpp',
  'main.cpp',
  'model.cpp',
  'scenarios.cpp',
  'trial.cpp',
  dependencies: [simulation, tool_common],
)

test('simulated seeds', srd_simulate, args: ['check', '1..400'], suite: ['unit', 'simulation'], timeout: 120)
test('simulated replay', srd_simulate, args: ['replay', '1..20'], suite: 'simulation', timeout: 120)
foreach name : ['incast', 'latecomer', 'dead-route', 'slow-route', 'mtu', 'deep-buffer', 'long-path', 'random-loss', 'many-peers']
  test('simulated ' + name, srd_simulate, args: ['measure', name], suite: 'simulation', timeout: 120)
endforeach
test('planted bugs', find_program('plant-bugs'), args: meson.project_build_root(), depends: srd_simulate, suite: 'extended', timeout: 300)
