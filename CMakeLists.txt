# The dnnl back end's library. Its sources lie in the Python package, so that an installed copy can build it too.
cmake_minimum_required(VERSION 3.18)
project(relayx LANGUAGES CXX)
add_subdirectory(relayx/backends/dnnl/native)
