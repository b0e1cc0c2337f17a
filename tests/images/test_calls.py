"""Function calls take images as `create` does."""

from tests.images.samples import Sample, fresh


def test_a_call_imports_on_first_use(client, registry, front, name):
    Sample([fresh(size=16)]).push(registry, name)
    source = f"docker://{front.address}/{name}"
    results = client.call_many(["print(len(open('/fresh').read()))"] * 2, layers=[source])
    assert [result.stdout for result in results] == ["16\n"] * 2 and front.count("/manifests/") == 1
