foreach name : ['faulty_worker', 'own_update_worker']
  executable(name, name + '.c', dependencies: [common, libdsparam], build_by_default: cmocka.found())
endforeach
executable('link', 'link.c', dependencies: common, build_by_default: cmocka.found())
