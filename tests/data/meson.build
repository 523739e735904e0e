foreach name : ['corpus', 'cpus', 'images', 'stream']
  test(
    name,
    executable('test_' + name, 'test_' + name + '.c', 'scratch.c', dependencies: [cmocka, data, threads]),
    suite: 'data',
  )
endforeach
