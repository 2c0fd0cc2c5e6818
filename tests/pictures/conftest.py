import pytest
from support.pictures import PRELUDE

import pgworld


@pytest.fixture(scope="module")
def world():
    with pgworld.World(4, trace_data=True) as world:
        world.exec(PRELUDE)
        world.exec("""
            line = init_device_mesh("cpu", (4,))
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        """)
        yield world
