"""A backend with only itwinai's methods."""

from itwin_profile.backends import GPUBackend


class AcmeBackend(GPUBackend):
    man_lib, man_type = None, "acme"

    def get_visible_gpu_ids(self):
        return [0]

    def get_handle_by_id(self, gpu_id):
        return gpu_id

    def get_handle_by_uuid(self, gpu_uuid):
        return 0

    def get_gpu_utilization(self, handle):
        return 50.0

    def get_gpu_power_usage(self, handle):
        return 100.0
