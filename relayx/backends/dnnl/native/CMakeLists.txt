cmake_minimum_required(VERSION 3.18)
project(relayx_dnnl LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "the dnnl back end runs on Linux only")
endif()

# Not find_package: the configuration in Intel's wheels does not fit the way that pip lays them out.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp HINTS ENV VIRTUAL_ENV ENV CONDA_PREFIX PATH_SUFFIXES include)
find_library(DNNL_LIBRARY dnnl HINTS "${DNNL_INCLUDE_DIR}/.." PATH_SUFFIXES lib lib64)
set(remedy "run `pip install onednn-devel-cpu-gomp`, or give the prefix of oneDNN 3")
if(NOT DNNL_INCLUDE_DIR OR NOT DNNL_LIBRARY)
  message(FATAL_ERROR "oneDNN was not found; ${remedy}")
endif()
find_file(DNNL_VERSION_HEADER oneapi/dnnl/dnnl_version.h HINTS "${DNNL_INCLUDE_DIR}" REQUIRED)
file(STRINGS "${DNNL_VERSION_HEADER}" is_version_3 REGEX "define DNNL_VERSION_MAJOR +3$")
if(NOT is_version_3)
  message(FATAL_ERROR "the oneDNN in ${DNNL_INCLUDE_DIR} is not version 3; ${remedy}")
endif()

add_library(relayx_dnnl SHARED builder.cc cache.cc description.cc plan.cc primitives.cc run.cc)
target_include_directories(relayx_dnnl SYSTEM PRIVATE "${DNNL_INCLUDE_DIR}")
target_link_libraries(relayx_dnnl PRIVATE "${DNNL_LIBRARY}")

add_library(relayx_dnnl_bridge SHARED bridge.cc)

foreach(target relayx_dnnl relayx_dnnl_bridge)
  # The time is spent in oneDNN, and most of a build's in its header, so one unit and -O1 do.
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF UNITY_BUILD ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow $<$<CONFIG:>:-O1>)
endforeach()
