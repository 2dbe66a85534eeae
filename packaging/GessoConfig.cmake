# find_package(Gesso) gives gesso_add_plugin. With COMPONENTS cuda it also looks for an nvcc.

if(TARGET Gesso::core)
  return()
endif()
get_filename_component(gesso_top "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

# A plugin must be built against the LibTorch that Gesso runs on.
if(NOT GESSO_TORCH)
  set(GESSO_TORCH "$ENV{GESSO_TORCH}")
endif()
execute_process(COMMAND "${CMAKE_COMMAND}" -E env "GESSO_TORCH=${GESSO_TORCH}" "${gesso_top}/libexec/gesso-find-torch"
  RESULT_VARIABLE gesso_status OUTPUT_VARIABLE gesso_torch ERROR_VARIABLE Gesso_NOT_FOUND_MESSAGE
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT gesso_status EQUAL 0)
  set(Gesso_FOUND FALSE)
  return()
endif()
unset(GESSO_TORCH)
set(GESSO_TORCH "${gesso_torch}" CACHE PATH "PyTorch's package folder" FORCE)

include("${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Plugin.cmake")
if("cuda" IN_LIST Gesso_FIND_COMPONENTS)
  include("${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake")
endif()

add_library(Gesso::core SHARED IMPORTED)
set_target_properties(Gesso::core PROPERTIES IMPORTED_LOCATION "${gesso_top}/lib/libgesso_core.so"
  INTERFACE_INCLUDE_DIRECTORIES "${gesso_top}/include" INTERFACE_COMPILE_FEATURES cxx_std_20)
add_library(Gesso::parts STATIC IMPORTED)
set_target_properties(Gesso::parts PROPERTIES IMPORTED_LOCATION "${gesso_top}/lib/libgesso_parts.a"
  INTERFACE_LINK_LIBRARIES "Gesso::core;Gesso::torch")
