find_package(doctest REQUIRED)

add_library(gesso_test_main OBJECT
  unit/main.cpp unit/cgroup_test.cpp unit/data_test.cpp unit/migration_test.cpp unit/planner_test.cpp)
target_link_libraries(gesso_test_main PUBLIC doctest::doctest gesso_host_headers)

add_executable(gesso-unit-tests unit/allocator_test.cpp unit/buffers_test.cpp unit/ops_test.cpp unit/steps_test.cpp)
target_link_libraries(gesso-unit-tests PRIVATE gesso_test_main gesso_host)
gesso_use_torch(gesso-unit-tests)

add_executable(gesso-probe probe.cpp)
target_link_libraries(gesso-probe PRIVATE gesso_host)
gesso_use_torch(gesso-probe)

add_library(product_op MODULE product_op.cpp "$<FILTER:$<TARGET_OBJECTS:compile>,INCLUDE,cpu_product>")
target_link_libraries(product_op PRIVATE Gesso::torch)
add_dependencies(product_op compile)
set_target_properties(product_op PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

add_subdirectory(gpu)
add_subdirectory(plugins)

foreach(name IN ITEMS disk driver)
  add_library(mock_${name} MODULE mocks/${name}.cpp)
  target_link_libraries(mock_${name} PRIVATE gesso_headers ${CMAKE_DL_LIBS})
  set_target_properties(mock_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mocks")
endforeach()

add_subdirectory(fuzz)

add_test(NAME unit COMMAND gesso-unit-tests)

# The models are too small for threads to pay, so files run side by side. Their workers import the references only once.
add_test(NAME python COMMAND "${PROJECT_SOURCE_DIR}/.venv/bin/python" -m pytest tests
  --numprocesses=logical --maxprocesses=4 --dist=loadfile WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
# Most of the time goes into starting LibTorch, which takes fewer page faults on huge pages.
set_tests_properties(python PROPERTIES TIMEOUT 3300
  ENVIRONMENT "GESSO_BUILD=${PROJECT_BINARY_DIR};OMP_NUM_THREADS=1;GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
