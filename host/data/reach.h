#pragma once

#include "config/dataset.h"
#include "data/listing.h"

/// Which files `data.subfolders` lets a dataset use.
namespace gesso {

/// An imported config's path is often changed to the folder of the images themselves, where kohya would find none.
Dataset as_laid_out(Dataset dataset);

/// Why a file is left out, if it is. A table at the top may caption the images below.
std::string out_of_reach(const Dataset& dataset, const ListedFile& file);

}  // namespace gesso
