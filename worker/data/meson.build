stb = dependency('stb', include_type: 'system')
zlib = dependency('zlib')

data = declare_dependency(
  link_with: static_library(
    'data',
    'catalog.c',
    'decode.c',
    'document.c',
    'folder.c',
    'idx.c',
    'image_source.c',
    'images.c',
    'input.c',
    'jsonl.c',
    'lines.c',
    'picture.c',
    'reader.c',
    'store.c',
    'stream.c',
    'texts.c',
    dependencies: [common, sodium, stb, zlib],
  ),
  dependencies: [common, sodium, stb, zlib],
)
