foreach name : ['batch', 'config', 'curriculum', 'hjson', 'local_steps', 'optimizer', 'precision']
  test(
    name,
    executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka, config]),
    suite: 'config',
    workdir: meson.current_source_dir(),
  )
endforeach

test(
  'batching',
  executable('test_batching', 'test_batching.c', dependencies: [cmocka, config, libdsparam]),
  suite: 'config',
  workdir: meson.current_source_dir(),
)
