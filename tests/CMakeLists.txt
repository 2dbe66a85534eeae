find_package(doctest REQUIRED)

add_library(gesso_test_main OBJECT unit/main.cpp unit/data_test.cpp unit/migration_test.cpp unit/planner_test.cpp)
target_link_libraries(gesso_test_main PUBLIC doctest::doctest gesso_host_headers)

add_executable(gesso-unit-tests unit/ops_test.cpp)
target_link_libraries(gesso-unit-tests PRIVATE gesso_test_main gesso_host Gesso::parts)
gesso_use_torch(gesso-unit-tests)

add_executable(gesso-probe probe.cpp)
target_link_libraries(gesso-probe PRIVATE gesso_host Gesso::parts)
gesso_use_torch(gesso-probe)

set(test_plugins "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/test-plugins")
gesso_add_plugin(faulty DIRECTORY "${test_plugins}" SOURCES plugins/faulty.cpp)
function(add_witness name)
  gesso_add_plugin(${name} NO_TORCH DIRECTORY "${test_plugins}" SOURCES plugins/witness.cpp)
  target_compile_definitions(${name} PRIVATE ${ARGN})
endfunction()
add_witness(witness)
add_witness(witness_next_major GESSO_SDK_VERSION="2.0")
add_witness(witness_next_minor GESSO_SDK_VERSION="1.99")
add_witness(witness_other_torch GESSO_LIBTORCH_VERSION="2.10.0")
add_witness(witness_other_cuda GESSO_CUDA_MAJOR="11")

foreach(name IN ITEMS disk driver)
  add_library(mock_${name} MODULE mocks/${name}.cpp)
  target_link_libraries(mock_${name} PRIVATE gesso_headers ${CMAKE_DL_LIBS})
  set_target_properties(mock_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mocks")
endforeach()

add_subdirectory(fuzz)

add_test(NAME unit COMMAND gesso-unit-tests)

file(GLOB python_tests CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS python_tests)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "\\1" name "${file}")
  add_test(NAME ${name} COMMAND "${PROJECT_SOURCE_DIR}/.venv/bin/python" -m pytest "${file}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  # The models are too small for threads to pay, so files run side by side instead.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "GESSO_BUILD=${PROJECT_BINARY_DIR};OMP_NUM_THREADS=1" TIMEOUT 1800)
endforeach()
