// A libcufile 1.13, which has no counters. It can be loaded, but moves no bytes.
#pragma GCC visibility push(default)
extern "C" {

long cuFileRead() { return -1; }

long cuFileGetVersion(int* version) {
  *version = 1130;
  return 0;
}
}
#pragma GCC visibility pop
