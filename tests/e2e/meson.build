executable('faulty_worker', 'faulty_worker.c', dependencies: [common, libdsparam], build_by_default: cmocka.found())
