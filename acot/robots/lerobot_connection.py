"""A connection to a LeRobot robot or teleoperator that writes nothing to its motors before `enable`.

LeRobot's `connect` cycles the torque and writes registers, and its `disconnect`, which garbage collection
also calls, cuts the torque. The methods that do so are overridden on the instances.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

from acot.control.guards import UnsafeMotionError
from acot.errors import AcotError, RobotError
from acot.robots.lerobot_devices import RELEASE_SETTING, import_lerobot, translate_errors

BUS_WRITE_METHODS = ("write", "sync_write", "configure_motors", "enable_torque", "disable_torque")
GOAL_REGISTER, TORQUE_REGISTER = "Goal_Position", "Torque_Enable"
MAX_READ_ATTEMPTS = 3

Methods = dict[str, Callable[..., object]]


class DeviceConnection:
    """`description` names the device's table in error messages."""

    def __init__(self, device: Any, description: str) -> None:
        self.device, self.description = device, description
        self.is_open = False
        self._components = find_components(device)
        self._deferred_calls: list[list[Callable[[], object]]] = [[] for _ in self._components]
        self._lock = threading.RLock()  # A built-in camera is read from its own thread.
        for component in self._components:
            component.disconnect = _ignore_call  # `__del__` calls it.

    @property
    def intercepts_all_writes(self) -> bool:
        """Whether every action has a motor on one of LeRobot's buses, as opposed to a vendor's SDK."""
        return sum(len(bus.motors) for bus in self._find_all_buses()) >= len(self.device.action_features)

    def open(self) -> None:
        if self.is_open:
            return
        self.is_open, self._deferred_calls = True, [[] for _ in self._components]
        try:
            with translate_errors(self.description, RobotError), self._defer_writes():
                self.device.connect(calibrate=False)
                if not self.device.is_calibrated:
                    raise RobotError(
                        f"{self.description}: the motors do not match a calibration for id = "
                        f"{self.device.id!r} in {self._components[-1].calibration_dir}. Check port and id, "
                        "or run lerobot-calibrate."
                    )
        except BaseException:
            self.close()
            self.is_open = False
            raise

    @contextmanager
    def lock_device(self) -> Iterator[None]:
        """Use the connected device from the control loop."""
        with self._lock, translate_errors(self.description, UnsafeMotionError):
            yield

    def read(self, read_values: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        """Call `read_values`. Without a reply, LeRobot's CAN drivers only log, and return the last values."""
        handler, thread_id = BufferingHandler(capacity=1000), threading.get_ident()
        handler.setLevel(logging.WARNING)
        handler.addFilter(lambda record: record.thread == thread_id)
        with self._lock, ExitStack() as stack:
            logging.getLogger("lerobot").addHandler(handler)
            stack.callback(logging.getLogger("lerobot").removeHandler, handler)
            for _ in range(MAX_READ_ATTEMPTS):
                handler.flush()
                values = read_values()
                if not handler.buffer:
                    return values
        raise UnsafeMotionError(
            f"{self.description}: the positions are stale. Check the power supply and the cables. "
            f"LeRobot reports: {handler.buffer[0].getMessage()}"
        )

    def configure_leader(self) -> None:
        """Complete LeRobot's `connect`, which frees the joints and may make the gripper a spring."""
        with self.lock_device():
            for calls in self._deferred_calls:
                while calls:
                    calls.pop(0)()

    def enable(self) -> None:
        """Complete LeRobot's `connect`, without releasing a powered joint or moving to a stale goal."""
        for component, calls in zip(self._components, self._deferred_calls, strict=True):
            buses = find_buses(component)
            with self.lock_device(), ExitStack() as stack:
                for bus in buses:
                    stack.enter_context(_override_methods(bus, _create_motionless_methods(bus)))
                if hasattr(getattr(component, "bus", None), "disable_all"):  # reBot's MotorBridge controller
                    stack.enter_context(_override_methods(component.bus, {"disable_all": _ignore_call}))
                if any(any(read_power_states(bus).values()) for bus in buses if is_serial_bus(bus)):
                    calls.clear()  # Servos accept a configuration only without torque, and retain it.
                while calls:
                    calls.pop(0)()
                for bus in buses:
                    bus.enable_torque()

    def release(self) -> None:
        """Power the motors off, which a driver with a vendor's SDK does only by disconnecting."""
        with self.lock_device():
            if self.intercepts_all_writes:
                for bus in self._find_all_buses():
                    bus.disable_torque()
                return
            with ExitStack() as stack:
                for config in self._get_configs_with_release_setting():
                    setattr(config, RELEASE_SETTING, True)
                    stack.callback(setattr, config, RELEASE_SETTING, False)
                self.disconnect()

    def close(self) -> None:
        """Disconnect with the torque on. A driver that cannot do so stays open until the process exits."""
        if self.is_open and (self.intercepts_all_writes or self._get_configs_with_release_setting()):
            with suppress(AcotError), self.lock_device(), self._defer_writes():  # It may not be connected.
                self.disconnect()

    def disconnect(self) -> None:
        """Call LeRobot's `disconnect`, which may cut the torque."""
        self.is_open = False
        with ExitStack() as stack:
            for component in self._components:
                methods: Methods = {"disconnect": partial(type(component).disconnect, component)}
                stack.enter_context(_override_methods(component, methods))
            self.device.disconnect()

    def _find_all_buses(self) -> list[Any]:
        return [bus for component in self._components for bus in find_buses(component)]

    def _get_configs_with_release_setting(self) -> list[Any]:
        configs = (getattr(component, "config", None) for component in self._components)
        return [config for config in configs if hasattr(config, RELEASE_SETTING)]

    @contextmanager
    def _defer_writes(self) -> Iterator[None]:
        with ExitStack() as stack:
            for component, calls in zip(self._components, self._deferred_calls, strict=True):
                methods: Methods = {"configure": partial(_defer_call, calls, component, "configure")}
                stack.enter_context(_override_methods(component, methods))
                for bus in find_buses(component):
                    methods = {name: partial(_defer_call, calls, bus, name) for name in BUS_WRITE_METHODS}
                    if not is_serial_bus(bus):  # A CAN bus's handshake enables the motors.
                        methods["connect"] = partial(_connect_without_handshake, bus)
                    stack.enter_context(_override_methods(bus, methods))
            yield


def find_components(device: Any) -> list[Any]:
    """`device` and the devices in its attributes, such as the two arms of a bimanual robot."""
    device_classes = import_lerobot("robots").Robot, import_lerobot("teleoperators").Teleoperator
    components = [device]
    for component in components:
        for value in vars(component).values():
            if isinstance(value, device_classes) and value not in components:
                components.append(value)
    return components


def find_buses(component: Any) -> list[Any]:
    bus_class = import_lerobot("motors").MotorsBusBase
    return list(dict.fromkeys(value for value in vars(component).values() if isinstance(value, bus_class)))


def is_serial_bus(bus: Any) -> bool:
    return isinstance(bus, import_lerobot("motors").SerialMotorsBus)


def read_power_states(serial_bus: Any) -> dict[str, bool]:
    values = serial_bus.sync_read(TORQUE_REGISTER, num_retry=MAX_READ_ATTEMPTS - 1)
    return {motor: bool(value) for motor, value in values.items()}


def _create_motionless_methods(bus: Any) -> Methods:
    """Overrides under which `configure` neither releases a motor nor gives it a goal to move to."""
    bus_class = type(bus)

    def enable_torque(*_: object, **__: object) -> None:
        for motor, is_powered in read_power_states(bus).items():
            if not is_powered:
                ticks = bus.read("Present_Position", motor, normalize=False)
                bus_class.write(bus, GOAL_REGISTER, motor, ticks, normalize=False)
                bus_class.enable_torque(bus, motor)

    def write_setting(method: str, data_name: str, *arguments: object, **options: object) -> None:
        if data_name.lower() not in (GOAL_REGISTER.lower(), TORQUE_REGISTER.lower()):
            getattr(bus_class, method)(bus, data_name, *arguments, **options)

    methods: Methods = {method: partial(write_setting, method) for method in ("write", "sync_write")}
    if is_serial_bus(bus):
        return methods | {"enable_torque": enable_torque}
    return methods | {"disable_torque": _ignore_call}  # A CAN bus does not report whether it is powered.


def _defer_call(
    calls: list[Callable[[], object]], target: Any, method: str, *arguments: object, **options: object
) -> None:
    calls.append(lambda: getattr(target, method)(*arguments, **options))


def _connect_without_handshake(bus: Any, *_: object, **__: object) -> None:
    type(bus).connect(bus, handshake=False)


def _ignore_call(*_: object, **__: object) -> None:
    pass


@contextmanager
def _override_methods(target: Any, methods: Methods) -> Iterator[None]:
    attributes = vars(target)
    previous_methods = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(previous_methods)
