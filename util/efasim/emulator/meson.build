emulator_sources = files(
  'command.cpp',
  'completion_queue.cpp',
  'context.cpp',
  'memory.cpp',
  'nic.cpp',
  'pinning.cpp',
  'queries.cpp',
  'queue_pair.cpp',
  'wire.cpp',
)
