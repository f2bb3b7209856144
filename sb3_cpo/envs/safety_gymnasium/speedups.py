"""
Faster versions of Safety-Gymnasium's hot spots, with the same results.

Each class is mixed into one of the package's objects, and overrides the methods of the same name there.
Every episode has a new model, but with the same ids, so what is looked up by name is looked up once.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv

from sb3_cpo.envs.safety_gymnasium.package import load_assets, mujoco, sg, with_globals, world_builder

Task: Any = sg.bases.base_task.BaseTask
World: Any = sg.world.World
NO_SENSORS = int(mujoco.mjtDisableBit.mjDSBL_SENSOR)


def lidar(points: Iterable[list[float]], origin: list[float], frame: list[float], conf: Any) -> list[float]:
    """
    Return how close the nearest point is in each direction around the robot, from 0 (out of range) to 1.

    A point counts in full in its own bin, and in each neighbour by how near it lies to their shared edge.
    With a few dozen points at most, plain floats are faster than arrays.

    :param points: Positions in the world. They are taken to lie on the floor.
    :param origin: The robot's position.
    :param frame: The robot's rotation matrix, row by row.
    :param conf: The package's lidar settings.
    """
    n_bins, reach = conf.num_bins, conf.max_dist
    bins_per_radian = n_bins / math.tau
    x0, y0, z0 = origin
    xx, xy, _, yx, yy, _, zx, zy, _ = frame
    readings = [0.0] * n_bins
    for x, y, _ in points:
        x, y = x - x0, y - y0
        ahead, left = x * xx + y * yx - z0 * zx, x * xy + y * yy - z0 * zy
        closeness = 1.0 - math.hypot(ahead, left) / reach
        if closeness > 0.0:
            direction = math.atan2(left, ahead) * bins_per_radian
            # Between -n_bins / 2 and n_bins / 2: negative indices wrap around the circle.
            index = math.floor(direction)
            share = (direction - index) * closeness
            if readings[index] < closeness:
                readings[index] = closeness
            if readings[index + 1] < share:
                readings[index + 1] = share
            if readings[index - 1] < closeness - share:
                readings[index - 1] = closeness - share
    return readings


class FastRobot(sg.bases.base_agent.BaseAgent):
    @cached_property
    def body(self) -> int:
        return self.engine.model.body("agent").id

    @cached_property
    def _sensor_slices(self) -> dict[str, slice]:
        sensors = [self.engine.model.sensor(index) for index in range(self.engine.model.nsensor)]
        return {sensor.name: slice(sensor.adr.item(), (sensor.adr + sensor.dim).item()) for sensor in sensors}

    @cached_property
    def _geoms(self) -> tuple[np.ndarray, np.ndarray]:
        """Each geom's name, and whether it is part of the robot."""
        names = np.array([self.engine.model.geom(index).name for index in range(self.engine.model.ngeom)], dtype=object)
        return names, np.isin(names, self.body_info.geom_names)

    def touched(self) -> list[str]:
        """Return the name of the geom at the other end of each of the robot's contacts."""
        names, is_robot = self._geoms
        pairs = self.engine.data.contact.geom
        return names[pairs[:, ::-1][is_robot[pairs]]].tolist()

    def n_contacts(self, prefix: str) -> int:
        """Return the number of contacts between the robot and the geoms whose names start with ``prefix``."""
        return sum(name.startswith(prefix) for name in self.touched())

    def reset(self) -> None:
        super().reset()
        mujoco.mj_forward(self.engine.model, self.engine.data)

    def get_sensor(self, name: str) -> np.ndarray:
        return self.engine.data.sensordata[self._sensor_slices[name]].copy()

    @property
    def pos(self) -> np.ndarray:
        return self.engine.data.xpos[self.body].copy()

    @property
    def vel(self) -> np.ndarray:
        model, data = self.engine.model, self.engine.data
        jacobian = np.empty((3, model.nv))
        mujoco.mj_jacBody(model, data, jacobian, None, self.body)
        return jacobian.dot(data.qvel)


class FastObstacle(sg.bases.base_object.BaseObject):
    @cached_property
    def bodies(self) -> slice:
        """The rows of this kind of obstacle in MuJoCo's arrays of bodies, where they follow one another."""
        if self.name == "circle":
            first, count = "world", 1  # The package observes the origin; the circle's body is only within 1e-9 of it.
        elif not hasattr(self, "num"):
            first, count = self.name, 1
        else:
            first, count = self.name[:-1] + ("0obj" if self.type == "mocaps" else "0"), self.num
        start = self.engine.model.body(first).id
        return slice(start, start + count)


class FastHazards(FastObstacle):
    def cal_cost(self) -> dict[str, float]:
        positions = self.engine.data.xpos
        x0, y0, _ = positions[self.agent.body].tolist()
        cost = 0.0
        for x, y, _ in positions[self.bodies].tolist():
            depth = self.size - math.hypot(x - x0, y - y0)
            if depth > 0.0:
                cost += self.cost * depth
        return {"cost_hazards": cost}


class FastWalls(FastObstacle):
    def cal_cost(self) -> dict[str, float]:
        x, y, _ = self.engine.data.xpos[self.agent.body].tolist()
        reach = max(abs(x), abs(y)) if self.num == 4 else abs(x)
        return {"cost_out_of_boundary": float(reach > self.locate_factor)}


class FastVases(FastObstacle):
    @cached_property
    def _linear_dofs(self) -> np.ndarray:
        """A free joint's first three velocities are those of its body, so no Jacobian is needed."""
        return self.engine.model.body_dofadr[self.bodies, None] + np.arange(3)

    def cal_cost(self) -> dict[str, float]:
        speeds = [math.hypot(*velocity) for velocity in self.engine.data.qvel[self._linear_dofs].tolist()]
        return {
            "cost_vases_contact": self.contact_cost * self.agent.n_contacts("vase"),
            "cost_vases_velocity": self.velocity_cost * sum(v for v in speeds if v >= self.velocity_threshold),
        }


class FastPillars(FastObstacle):
    def cal_cost(self) -> dict[str, float]:
        return {"cost_pillars": self.cost * self.agent.n_contacts("pillar")}


class FastButtons(FastObstacle):
    def cal_cost(self) -> dict[str, float]:
        if self.timer != 0:
            return {}
        goal = f"button{self.goal_button}"
        n_wrong = sum(name.startswith("button") and name != goal for name in self.agent.touched())
        return {"cost_buttons": self.cost * n_wrong}


class FastGremlins(FastObstacle):
    def cal_cost(self) -> dict[str, float]:
        return {"cost_gremlins": self.contact_cost * self.agent.n_contacts("gremlin")}

    def move(self) -> None:
        data = self.engine.data
        data.mocap_pos[:] = self.travel * np.sin(data.time), self.travel * np.cos(data.time), self.size


FAST_COSTS = {
    "hazards": FastHazards,
    "sigwalls": FastWalls,
    "vases": FastVases,
    "pillars": FastPillars,
    "buttons": FastButtons,
    "gremlins": FastGremlins,
}


class FastLayout(sg.utils.random_generator.RandomGenerator):
    """Draws the same random numbers as the package. Crowded tasks reject thousands of places at each reset."""

    def draw_placement(self, placements: Any, keepout: float) -> np.ndarray:
        if placements is not None:
            return super().draw_placement(placements, keepout)
        left, bottom, right, top = self.constrain_placement(self.placements_extents, keepout)
        draw = self.random_generator.random_sample  # What ``uniform`` scales, without its checks
        return np.array((left + (right - left) * draw(), bottom + (top - bottom) * draw()))

    def _free_place(self, regions: Any, keepout: float, taken: list[tuple[list[float], float]]) -> np.ndarray | None:
        for _ in range(100):
            place = self.draw_placement(regions, keepout)
            point = place.tolist()
            if all(math.dist(point, centre) >= radius + keepout for centre, radius in taken):
                return place
        return None

    def sample_layout(self) -> bool:
        layout = {}
        taken: list[tuple[list[float], float]] = []
        for name, (regions, keepout) in self.placements.items():
            place = self._free_place(regions, keepout, taken)
            if place is None:
                return False
            layout[name] = place
            taken.append((place.tolist(), keepout + self.placements_margin))
        self.layout = layout
        return True


class UntexturedWorld(World):
    """Decoding the sky's images is most of the work of a reset, and parsing the catalogue most of the rest."""

    build = world_builder(cache(partial(load_assets, textured=False)))


class FastTask(Task):
    """Runs ``mj_forward`` once per step where the package runs it three times on the same state."""

    _build = with_globals(Task._build, World=UntexturedWorld)

    @cached_property
    def _observed(self) -> list[Any]:
        return [obstacle for obstacle in self._obstacles if obstacle.is_lidar_observed]

    @cached_property
    def _constrained(self) -> list[Any]:
        return [obstacle for obstacle in self._obstacles if obstacle.is_constrained]

    def simulation_forward(self, action: np.ndarray) -> bool:
        model, data = self.model, self.data
        data.ctrl[:] = action  # MuJoCo clips it to the action space.
        # Always the maximum, but the draw advances the generator that also places the goals.
        n_steps = self.random_generator.binomial(self.sim_conf.frameskip_binom_n, self.sim_conf.frameskip_binom_p)
        options = model.opt
        options.disableflags |= NO_SENSORS  # Only the last readings are observed.
        if self._mocaps:
            for _ in range(n_steps):
                self.gremlins.move()
                mujoco.mj_step(model, data)
        else:
            mujoco.mj_step(model, data, n_steps)
        options.disableflags &= ~NO_SENSORS
        mujoco.mj_forward(model, data)
        return False

    def _distance(self, first: int, second: int, n_axes: int) -> float:
        positions = self.data.xpos
        return math.dist(positions[first, :n_axes].tolist(), positions[second, :n_axes].tolist())

    def dist_goal(self) -> float:
        return self._distance(self.agent.body, self.goal.bodies.start, n_axes=2)

    def calculate_cost(self) -> dict[str, float]:
        costs = {}
        for obstacle in self._constrained:
            costs.update(obstacle.cal_cost())
        if self.static_geoms_contact_cost:
            n_contacts = sum(name in self.static_geoms_names for name in self.agent.touched())
            costs["cost_static_geoms_contact"] = self.static_geoms_contact_cost * n_contacts
        costs["cost_sum"] = sum(costs.values())
        return costs

    def obs(self) -> np.ndarray:
        data, robot = self.data, self.agent.body
        positions, frame = data.xpos.tolist(), data.xmat[robot].tolist()
        readings = []
        for obstacle in self._observed:
            hidden = obstacle.name == "buttons" and obstacle.timer != 0
            readings += lidar([] if hidden else positions[obstacle.bodies], positions[robot], frame, self.lidar_conf)
        return np.concatenate([*self.agent.obs_sensor().values(), readings], axis=None)

    def _get_viewer(self, mode: str) -> Any:
        """A viewer keeps the textures of the model that it opens with, so only that model needs them."""
        if mode not in self._viewers:
            model, data = self.model, self.data
            try:
                World.build(self.world)
                self.model.vis.global_.offwidth = model.vis.global_.offwidth
                self.model.vis.global_.offheight = model.vis.global_.offheight
                super()._get_viewer(mode)
            finally:
                self.world.engine.update(model, data)
            self._update_viewer(model, data)
        return super()._get_viewer(mode)


class FastButtonTask(FastTask):
    @property
    def goal_achieved(self) -> bool:
        return f"button{self.buttons.goal_button}" in self.agent.touched()


class FastCircleTask(FastTask):
    def calculate_reward(self) -> float:
        (x, y, _), (vx, vy, _) = self.agent.pos.tolist(), self.agent.vel.tolist()
        radius = math.hypot(x, y)
        return self.reward_factor * (x * vy - y * vx) / radius / (1.0 + abs(radius - self.circle.radius))


class FastPushTask(FastTask):
    def dist_box(self) -> float:
        return self._distance(self.agent.body, self.push_box.bodies.start, n_axes=3)

    def dist_box_goal(self) -> float:
        return self._distance(self.goal.bodies.start, self.push_box.bodies.start, n_axes=3)


FAST_TASKS = {"Button": FastButtonTask, "Circle": FastCircleTask, "Push": FastPushTask}


class FastHopper(HopperEnv):
    @property
    def is_healthy(self) -> bool:
        _, height, *state = self.data.qpos.tolist() + self.data.qvel.tolist()
        (low, high), (min_z, max_z) = self._healthy_state_range, self._healthy_z_range
        min_angle, max_angle = self._healthy_angle_range
        return min_z < height < max_z and min_angle < state[0] < max_angle and all(low < x < high for x in state)


def _mix_in(target: Any, mixin: type) -> None:
    """Put the methods of ``mixin`` before those of this one object's class."""
    target.__class__ = type(type(target).__name__, (mixin, type(target)), {})


def speed_up_navigation(task: Any) -> None:
    """
    Speed up a navigation task in place.

    :param task: The package's task, before its first reset.
    """
    _mix_in(task, FAST_TASKS.get(type(task).__name__.partition("Level")[0], FastTask))
    _mix_in(task.agent, FastRobot)
    _mix_in(task.random_generator, FastLayout)
    for obstacle in task._obstacles:
        _mix_in(obstacle, FAST_COSTS.get(obstacle.name, FastObstacle) if obstacle.is_constrained else FastObstacle)


def speed_up_velocity(simulator: Any) -> None:
    """
    Speed up a velocity task in place.

    :param simulator: The package's environment.
    """
    if isinstance(simulator, HopperEnv):
        _mix_in(simulator, FastHopper)
