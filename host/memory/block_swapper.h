#pragma once

#include "memory/transfer.h"
#include "memory/units.h"
#include "model/layouts.h"

namespace gesso {

/// Block swap: brings units from RAM. Nothing is copied back: an optimizer changes the host's values.
class BlockSwapper final : public Units {
 public:
  /// A weight without a value is read from `files` each time, by its declared names.
  BlockSwapper(std::vector<Block> units, FileTensors files, at::Device device)
      : Units(std::move(units)), files_(std::move(files)), device_(device), uploader_(device) {}

 private:
  Arrival bring(const Unit& unit) override;

  FileTensors files_;
  at::Device device_;
  Uploader uploader_;
};

}  // namespace gesso
