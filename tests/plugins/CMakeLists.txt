set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/test-plugins")

gesso_add_plugin(careless SOURCES careless.cpp)
gesso_add_plugin(faulty SOURCES faulty.cpp)

function(add_witness name)
  gesso_add_plugin(${name} NO_TORCH SOURCES witness.cpp)
  target_compile_definitions(${name} PRIVATE ${ARGN})
endfunction()
add_witness(witness)
add_witness(witness_next_major GESSO_SDK_VERSION="2.0")
add_witness(witness_next_minor GESSO_SDK_VERSION="1.99")
add_witness(witness_other_torch GESSO_LIBTORCH_VERSION="2.10.0")
add_witness(witness_other_cuda GESSO_CUDA_MAJOR="11")

# These see the stored headers alone, and so their binaries are ones that SDK 1.0 would have made.
set(stored "${PROJECT_SOURCE_DIR}/tests/stored/sdk-1.0")
configure_file("${PROJECT_SOURCE_DIR}/sdk/core/version.h.in" version/gesso/version.h @ONLY)
add_library(sdk_1_0 INTERFACE)
target_include_directories(sdk_1_0 INTERFACE "${stored}/include" "${CMAKE_CURRENT_BINARY_DIR}/version")
target_compile_definitions(sdk_1_0 INTERFACE GESSO_SDK_VERSION="1.0")
target_link_libraries(sdk_1_0 INTERFACE $<LINK_ONLY:Gesso::core> $<LINK_ONLY:Gesso::parts>)
target_link_options(sdk_1_0 INTERFACE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
foreach(name IN ITEMS toy pixart radam)
  add_library(${name} MODULE "${stored}/${name}.cpp")
  target_link_libraries(${name} PRIVATE sdk_1_0)
  set_target_properties(${name} PROPERTIES PREFIX "")
  gesso_use_torch(${name})
endforeach()
# Apart from the others, because some tests load that whole folder.
set_target_properties(pixart radam PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/sdk-1.0")

# This builds on the stored plugin's source, with today's headers.
gesso_add_plugin(sloppy SOURCES sloppy.cpp)
target_include_directories(sloppy PRIVATE "${stored}")

# test_install.py builds the examples against an install. They are declared here for clang-tidy.
file(GLOB examples CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/examples/*/*.cpp")
gesso_add_plugin(examples SOURCES ${examples})
set_target_properties(examples PROPERTIES EXCLUDE_FROM_ALL ON)
