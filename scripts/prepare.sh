# shellcheck shell=bash
# Sourced by the other scripts: installs packages, builds, and sets up mpirun.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# shellcheck disable=SC2034  # The scripts that source this file use them.
{
  build_packages=(g++ cmake ninja-build libhwy-dev libspdlog-dev libcli11-dev nlohmann-json3-dev
    libprotobuf-dev protobuf-compiler libyaml-cpp-dev libsodium-dev libfabric-dev libopenmpi-dev
    openmpi-bin)
  # Any release of Boost will do, and their packages exclude each other.
  [[ -e /usr/include/boost/asio.hpp ]] || build_packages+=(libboost-dev)
  test_packages=(libgtest-dev libgmock-dev pkgconf python3 iproute2 nftables)
}

# install_packages NAME...: installs those that are missing, or says how to.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not a Debian system. The build needs what Debian calls: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  local as_root=()
  if ((EUID != 0)); then
    # sudo may ask for a password only if someone is there to type it.
    if command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      as_root=(sudo)
    else
      echo "Some packages are missing. Run this line as root, then try again:" >&2
      echo "  apt-get update && apt-get install -y --no-install-recommends ${missing[*]}" >&2
      exit 1
    fi
  fi
  echo "Installing: ${missing[*]}" >&2
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  "${apt[@]}" update >&2 || echo "apt-get update failed; trying the package lists at hand" >&2
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# build PRESET [CMAKE_OPTION...]
build() {
  local preset=$1 log
  shift
  echo "Building in build/$preset" >&2
  if ! log=$(cmake -S "$root" --preset "$preset" "$@" 2>&1); then
    echo "$log" >&2
    exit 1
  fi
  cmake --build "$root/build/$preset" --parallel "$(nproc)" >&2
}

# Lets Open MPI run as root and with more ranks than cores, and keeps it on this host. Its shared
# memory transport is the one that it would choose here anyway.
set_up_mpi() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1
  export OMPI_MCA_plm_rsh_agent=false  # Without ssh installed, mpirun would not start at all.
  export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo
  export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}
}
