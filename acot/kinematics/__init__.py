"""Forward and inverse kinematics, and the Cartesian workspace, without torch."""
