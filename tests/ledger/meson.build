foreach name, extra : {'following': ['fixture.c'], 'health': ['fixture.c'], 'histories': [], 'ledger': ['fixture.c'], 'planning': [], 'whole_batches': ['fixture.c']}
  test(name, executable('test_' + name, 'test_@0@.c'.format(name), extra, dependencies: [ledger, cmocka]), suite: 'ledger')
endforeach
