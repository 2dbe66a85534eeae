cmake_minimum_required(VERSION 3.22)
project(RAdam LANGUAGES CXX)

find_package(Gesso 1.0 REQUIRED)
gesso_add_plugin(radam SOURCES radam.cpp)
