"""A step that Dynamo has to trace tensor by tensor, if it is compiled with `fullgraph=True`."""


def mid_graph(optimizer, scaler=None):
    def step_and_go_on():
        scaler.step(optimizer) if scaler else optimizer.step()
        return len(optimizer.param_groups)  # A step that came last would be taken after the graph.

    return step_and_go_on
