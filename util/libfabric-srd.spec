# rpmbuild -tb srd-VERSION.tar.xz finds this. See docs/install.md.
# --without tools leaves the programs out, and so needs neither CLI11 nor nlohmann-json.
%bcond_without tools
%{!?meson_options: %global meson_options %{nil}}

Name:           libfabric-srd
Version:        0.1.0
Release:        1%{?dist}
Summary:        libfabric provider with EFA's programming model on any machine
License:        Unspecified
Source0:        srd-%{version}.tar.xz

%if 0%{?rhel} == 8
BuildRequires:  gcc-toolset-12-gcc-c++
%else
BuildRequires:  gcc-c++ >= 11
%endif
BuildRequires:  meson >= 0.58
BuildRequires:  pkgconfig(libfabric) >= 1.17
BuildRequires:  pkgconfig(libibverbs)
BuildRequires:  pkgconfig(libsodium)
%if %{with tools}
BuildRequires:  pkgconfig(CLI11)
BuildRequires:  pkgconfig(nlohmann_json)
%endif
# The provider needs more of libfabric than its symbols show.
Requires:       libfabric >= 1.17
Recommends:     libibverbs

%description
The srd provider drives an EFA device, or supplies the same queue pairs over
shared memory and UDP. Select it with FI_PROVIDER=srd. This package also has
the programs srd-info, srd-stat, srd-bench and efasim, unless it was built
without them.

%prep
%setup -q -n srd-%{version}

%build
%if 0%{?rhel} == 8
. /opt/rh/gcc-toolset-12/enable
%endif
meson setup build-rpm --prefix %{_prefix} --libdir %{_lib} -Ddebug=true -Dtests=disabled \
    -Dtools=%{?with_tools:enabled}%{!?with_tools:disabled} %{meson_options}
ninja -C build-rpm %{?_smp_mflags}

%install
DESTDIR=%{buildroot} meson install -C build-rpm --no-rebuild --quiet
find %{buildroot} -type f -not -path '*%{_mandir}/*' -printf '/%%P\n' >files.list

%files -f files.list
%doc README.md CHANGELOG.md docs/*.md
%{_mandir}/man*/*
