/* <linux/kfd_ioctl.h> includes <drm/drm.h>, which distributions install under another name. */
#include <libdrm/drm.h>
