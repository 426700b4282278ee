#pragma once

#include "extent.hpp"

namespace headrace {

/// Brings the blocks of 2 MiB that the extent touches into the page cache, each as one page.
/// pread would add 512 pages for each, under a lock on the file on which other readers spin.
///
/// It is only advice: a kernel or file system without such pages may leave nearly all to pread.
void cache_as_huge_pages(int fd, Extent extent);

}  // namespace headrace
