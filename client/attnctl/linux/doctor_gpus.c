/* The GPUs as the kernel shows them, and their runtimes. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/linux/doctor_files.h"
#include "kernels/gpu/modules.h"
#include "os/gpu.h"
#include "os/library.h"

#define PCI_AMD 0x1002
#define PCI_NVIDIA 0x10de
#define PCI_DISPLAY 0x03
#define PCI_ACCELERATOR 0x12

#define OLDEST_HIP_MAJOR 5
#define NEWEST_HIP_MAJOR 7
#define OLDEST_CUDA 11070

#define ENOUGH_MEMLOCK GIB

static const struct chip {
    const char *name;
    bool supported, integrated;
} chips[] = {
#define CHIP(name, kfd_version, family, target, units, machine, integrated, ...) {#name, true, integrated},
#include "kernels/gpu/chips.def"
#undef CHIP
    {"gfx902", false, true},
    {"gfx90c", false, true},
    {"gfx1037", false, true},
};

/* 0 if there is none. */
static uint64_t read_number(const char *folder, const char *file)
{
    char path[PATH_MAX], line[128];

    snprintf(path, sizeof path, "%s/%s", folder, file);

    FILE *stream = fopen(path, "re");
    if (!stream)
        return 0;

    const uint64_t value = fgets(line, sizeof line, stream) ? strtoull(line, NULL, 0) : 0;
    fclose(stream);
    return value;
}

static bool has_card_of(const struct check *check, uint64_t vendor)
{
    CLEANUP(globfree) glob_t cards;

    check_glob(check, "/sys/bus/pci/devices/*", &cards);
    for (size_t i = 0; i < cards.gl_pathc; i++) {
        uint64_t class = read_number(cards.gl_pathv[i], "class") >> 16;

        if (read_number(cards.gl_pathv[i], "vendor") == vendor &&
            (class == PCI_DISPLAY || class == PCI_ACCELERATOR))
            return true;
    }
    return false;
}

static struct chip chip_of(const char *name)
{
    for (size_t i = 0; i < ARRAY_SIZE(chips); i++)
        if (strcmp(name, chips[i].name) == 0)
            return chips[i];
    return (struct chip){.name = name};
}

static void check_chips(struct check *check)
{
    struct os_amd_gpu gpus[OS_MAX_AMD_GPUS];
    const unsigned count = os_amd_gpus(check->root, gpus);
    unsigned usable = 0, first_card = 0;

    for (unsigned i = 0; i < count; i++) {
        const struct chip chip = chip_of(gpus[i].arch);

        check_report(check, chip.supported ? FINE : WARNING, "hip:%u is %s%s%s", i, chip.name,
                     chip.integrated ? ", integrated" : "",
                     chip.supported ? "" : ", which attnd does not support");
        if (!first_card && chip.supported && !chip.integrated)
            first_card = i;
        usable += chip.supported;
    }
    if (count == 0) {
        check_report(check, PROBLEM, "the amdgpu driver lists no GPU for compute");
        check_advise(
            "Look at `sudo dmesg | grep -i kfd`. The kernel or its firmware may be older than the card.");
    } else if (usable == 0) {
        check_report(check, PROBLEM, "no AMD GPU here is supported");
        check_advise("attnd runs on " GPU_CHIP_NAMES ". Start it with --device cpu.");
    } else if (chip_of(gpus[0].arch).integrated && first_card) {
        check_report(check, WARNING,
                     "the integrated GPU is listed first, so programs that take GPU 0 miss the card");
        check_advise(
            "attnd takes the card, as with --device hip:%u. Start others with HIP_VISIBLE_DEVICES=%u.",
            first_card, first_card);
    }
    check->usable_gpus += usable;
}

static void *open_hip_library(const struct check *check)
{
    const char *rocm = getenv("ROCM_PATH");

    if (check->hip_library) {
        library_open_beside(check->hip_library, "libamd_comgr.so"); /* as the daemon does */
        return dlopen(check->hip_library, RTLD_LAZY);
    }

    const char *roots[] = {rocm, "", "/opt/rocm"};
    for (size_t i = rocm ? 0 : 1; i < ARRAY_SIZE(roots); i++) {
        for (int major = NEWEST_HIP_MAJOR; major >= OLDEST_HIP_MAJOR - 1; major--) {
            char path[PATH_MAX];

            snprintf(path, sizeof path, "%s%slibamdhip64.so.%d", roots[i], *roots[i] ? "/lib/" : "", major);

            void *library = dlopen(path, RTLD_LAZY);
            if (library)
                return library;
        }
    }
    return NULL;
}

/* The library stays open: a GPU runtime does not survive being unloaded. */
static void check_hip_library(struct check *check)
{
    void *library = open_hip_library(check);
    int (*get_version)(int *) = library ? (int (*)(int *))dlsym(library, "hipRuntimeGetVersion") : NULL;
    int version = 0;

    if (!get_version || get_version(&version) != 0) {
        check_report(check, PROBLEM, "there is no HIP library that works (%s)",
                     check->hip_library ? check->hip_library : "libamdhip64.so");
    } else if (version / 10000000 < OLDEST_HIP_MAJOR) {
        check_report(check, PROBLEM, "the HIP library is too old (version %d)", version);
    } else {
        check_report(check, FINE, "HIP %d.%d", version / 10000000, version / 100000 % 100);
        return;
    }
    check_advise(
        "Install the HIP runtime of ROCm %d to %d. If it is not in /opt/rocm, set ROCM_PATH, or give attnd "
        "--hip-library.",
        OLDEST_HIP_MAJOR, NEWEST_HIP_MAJOR);
}

/* Only AMD's DKMS driver has a version of its own, and the calls that HIP's legacy IPC mode needs. */
static void check_ipc_mode(struct check *check)
{
    const char *legacy = getenv("HSA_ENABLE_IPC_MODE_LEGACY");
    CLEANUP(globfree) glob_t version;

    check_glob(check, "/sys/module/amdgpu/version", &version);
    if (version.gl_pathc > 0 || (legacy && strcmp(legacy, "0") == 0))
        return;
    check_report(check, WARNING,
                 "amdgpu is the kernel's own driver, with which HIP may not pass GPU tensors to the daemon");
    check_advise("Set HSA_ENABLE_IPC_MODE_LEGACY=0 for both the client and attnd, with ROCm 6.3 or later. "
                 "Direct mode and host tensors do not need it.");
}

/* Returns how many files match, whether or not they can be used. */
static size_t check_device_files(struct check *check, const char *pattern)
{
    CLEANUP(globfree) glob_t files;

    check_glob(check, pattern, &files);
    for (size_t i = 0; i < files.gl_pathc; i++)
        if (check_access(check, files.gl_pathv[i]))
            check_report(check, FINE, "%s can be used", files.gl_pathv[i]);
    return files.gl_pathc;
}

static void check_amd(struct check *check)
{
    if (check_device_files(check, "/dev/kfd") == 0) {
        bool has_card = has_card_of(check, PCI_AMD);

        check_report(check, has_card ? PROBLEM : FINE,
                     has_card ? "there is an AMD GPU but no /dev/kfd" : "no AMD GPU, and no /dev/kfd");
        if (has_card)
            check_advise("Run `sudo modprobe amdgpu`. For a container, start it with --device /dev/kfd "
                         "--device /dev/dri.");
        return;
    }
    if (check_device_files(check, "/dev/dri/renderD*") == 0) {
        check_report(check, PROBLEM, "there is no /dev/dri/renderD*");
        check_advise("For a container, start it with --device /dev/dri.");
    }
    check_chips(check);
    check_hip_library(check);
    check_ipc_mode(check);
}

static void check_cuda_library(struct check *check)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    int (*get_version)(int *) = library ? (int (*)(int *))dlsym(library, "cuDriverGetVersion") : NULL;
    int version = 0;

    if (get_version && get_version(&version) == 0 && version < OLDEST_CUDA) {
        check_report(check, PROBLEM, "NVIDIA's driver is too old (CUDA version %d)", version);
        check_advise("Install release 515 or later.");
    } else if (library) {
        check_report(check, FINE, "libcuda.so.1 loads");
        check->usable_gpus++;
    } else {
        check_report(check, PROBLEM, "%s", dlerror());
        check_advise("Install the libraries that come with NVIDIA's driver. The CUDA toolkit is not needed.");
    }
}

static void check_nvidia(struct check *check)
{
    if (check_device_files(check, "/dev/nvidiactl") == 0) {
        if (has_card_of(check, PCI_NVIDIA)) {
            check_report(check, PROBLEM, "there is an NVIDIA GPU but no /dev/nvidiactl");
            check_advise("Install NVIDIA's driver and run `sudo modprobe nvidia`. For a container, start it "
                         "with --gpus all.");
        }
        return;
    }

    check_cuda_library(check);
}

/* Windows drives the GPUs, so the kernel does not say what they are. It puts NVIDIA's library in place
 * itself. */
static void check_wsl(struct check *check)
{
    CLEANUP(globfree) glob_t cuda;

    check_report(check, FINE, "this is WSL2, which has /dev/dxg in place of /dev/kfd");
    check_device_files(check, "/dev/dxg");
    check_glob(check, "/usr/lib/wsl/lib/libcuda.so.1", &cuda);
    if (cuda.gl_pathc > 0) {
        check_cuda_library(check);
    } else if (open_hip_library(check) || check->hip_library) {
        check_hip_library(check);
        check_advise("HIP must be able to use /dev/dxg: install ROCm's runtime for WSL, or librocdxg.");
    } else {
        check_report(check, WARNING, "there is no HIP library, and Windows has supplied no CUDA library");
        check_advise("For an AMD card, install ROCm with its runtime for WSL, or with librocdxg.");
    }
}

void check_gpus(struct check *check)
{
    if (os_gpus_are_wddm(check->root)) {
        check_wsl(check);
        return;
    }
    check_amd(check);
    check_nvidia(check);
}

void check_limits(struct check *check)
{
    struct rlimit limit;

    if (check->usable_gpus && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < ENOUGH_MEMLOCK) {
        check_report(check, WARNING,
                     "the memlock limit is %s, so a daemon started from here may be unable to pin buffers",
                     text_bytes(limit.rlim_cur).string);
        check_advise(
            "Raise it with `ulimit -l unlimited` or in /etc/security/limits.conf, or use attnd.service.");
    }
}
