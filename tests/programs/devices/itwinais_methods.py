"""Reads two GPUs through the methods that itwinai's backends have."""

from scripted import tell

from itwin_profile.backends import detect_gpu_backend

backend = detect_gpu_backend()
ids = backend.get_visible_gpu_ids()
by_id, by_uuid = backend.get_handle_by_id(ids[0]), backend.get_handle_by_uuid(backend.visible_devices()[1].uuid)
readings = [
    backend.get_gpu_power_usage(by_id),
    backend.get_gpu_power_usage(by_uuid),
    backend.get_gpu_utilization(by_id),
]
tell(type=backend.man_type, library=backend.man_lib.__name__, ids=ids, readings=readings)
