test('wire', executable('test_wire', 'test_wire.c', dependencies: [proto, cmocka]), suite: 'proto')
test('channel', executable('test_channel', 'test_channel.c', dependencies: [proto, cmocka]), suite: 'proto')
