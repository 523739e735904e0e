foreach name : ['corpus', 'cpus', 'files', 'images', 'stream']
  test(
    name,
    executable('test_' + name, 'test_' + name + '.c', 'scratch.c', dependencies: [cmocka, data, threads]),
    suite: 'data',
  )
endforeach
