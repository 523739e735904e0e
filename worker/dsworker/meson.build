dsworker_parts = declare_dependency(
  sources: files(
    'declare.c',
    'main.c',
    'sample.c',
    'self_test/cases.c',
    'self_test/harness.c',
    'self_test/self_test.c',
    'self_test/speed.c',
    'train.c',
    'watchdog.c',
  ),
  dependencies: [cpu, libdsparam, models, proto],
)
