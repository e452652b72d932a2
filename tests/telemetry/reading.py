from prometheus_client.parser import text_string_to_metric_families

KEY = "sk-never-logged"
AUTH = {"authorization": f"Bearer {KEY}"}


class Scraped:
    def __init__(self, http):
        reply = http.get("/metrics")
        assert reply.status == 200
        self.text = reply.text
        self.samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        chosen = (each for each in self.samples if each.name == f"tokenport_{name}")
        return sum(each.value for each in chosen if labels.items() <= each.labels.items())


def post(api, path="/v1/completions", headers=None, **fields):
    return api.send("POST", path, fields, AUTH | (headers or {}))


def complete(api, tokens, prompt="a", **fields):
    return post(api, prompt=prompt, min_tokens=tokens, max_tokens=tokens, **fields)
