test('store', executable('test_store', 'test_store.c', dependencies: [support, disk]), timeout: 120)
