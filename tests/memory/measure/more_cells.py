"""Fifteen more cells that run out of memory. A model wrote them, after the advice that they test was finished."""

from cell_runner import Cell

CELLS = [
    Cell(
        "an LSTM that keeps its state in an attribute",
        8,
        """
        class Forecaster(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm, self.head, self.hidden = nn.LSTM(8, 64), nn.Linear(64, 1), None
            def forward(self, x):
                out, self.hidden = self.lstm(x, self.hidden)
                return self.head(out)
        model, data = Forecaster(), torch.randn(12, 8, 64, 8)
        """,
        """
        losses = []
        for xb in data:
            loss = F.mse_loss(model(xb), xb[..., :1])
            loss.backward(retain_graph=True)
            losses.append(loss.item())
        """,
        "torch.tensor(losses)",
        {
            "detach": [
                ("(retain_graph=True)", "(); model.hidden = [each.detach() for each in model.hidden]"),
            ]
        },
        r"`model.hidden = \[each.detach\(\) for each in model.hidden\]`",
    ),
    Cell(
        "a forward hook that is never removed, and records every activation",
        8,
        """
        model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        images = torch.randn(24, 8, 3, 32, 32)
        """,
        """
        activations = {"conv": []}
        def record(module, inputs, output):
            activations["conv"].append(output.detach())
        model[0].register_forward_hook(record)
        with torch.no_grad():
            labels = [model(xb).argmax(1) for xb in images]
        """,
        "torch.cat(labels).float()",
        {"kept results": [("output.detach()", "output.mean((2, 3))")]},
        r"append.*activations\['conv'\]` grows",
    ),
    Cell(
        "greedy decoding by hand, with gradients on",
        6,
        """
        embed, head = nn.Embedding(500, 64), nn.Linear(64, 500)
        body = nn.TransformerEncoderLayer(64, 2, 256, dropout=0, batch_first=True)
        model, prompt = nn.Sequential(embed, body, head).eval(), torch.randint(500, (4, 16))
        """,
        """
        def generate(ids, count):
            scores = []
            for _ in range(count):
                logits = model(ids)[:, -1]
                scores.append(logits.log_softmax(-1).max(-1).values)
                ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], 1)
            return ids, sum(scores)
        text, score = generate(prompt, 20)
        """,
        "score",
        {"no_grad": [("def generate", "@torch.no_grad()\ndef generate")]},
        r"logits = model",
    ),
    Cell(
        "a sweep that keeps every trained model",
        12,
        "x, y = torch.randn(32, 256), torch.randn(32, 256)",
        """
        results = {}
        for lr in (0.3, 0.1, 0.03, 0.01, 0.003, 0.001):
            net = mlp(256, 512, 256)
            opt = torch.optim.Adam(net.parameters(), lr)
            loss = F.mse_loss(net(x), y)
            loss.backward()
            opt.step()
            results[lr] = {"model": net, "optimizer": opt, "loss": loss.item()}
        """,
        "torch.tensor([each['loss'] for each in results.values()])",
        {"kept results": [('"model": net, "optimizer": opt, ', "")]},
        r"results\[lr\] =.*`results` grows",
    ),
    Cell(
        "embeddings gathered with torch.cat in a loop",
        12,
        "model, data = nn.Linear(16, 512).eval(), torch.randn(16, 256, 16)",
        """
        embeddings = torch.empty(0, 512)
        with torch.no_grad():
            for xb in data:
                embeddings = torch.cat([embeddings, model(xb)])
        """,
        "embeddings",
        {
            "preallocate": [
                ("empty(0, 512)", "empty(16 * 256, 512)"),
                ("for xb in data", "for index, xb in enumerate(data)"),
                ("embeddings = torch.cat([embeddings, model(xb)])", "embeddings[index * 256 :][:256] = model(xb)"),
            ]
        },
        r"`embeddings` grows",
    ),
    Cell(
        "nearest neighbours from a whole similarity matrix",
        8,
        "vectors = torch.randn(3000, 32)",
        """
        unit = F.normalize(vectors)
        similarity = unit @ unit.T
        nearest = similarity.topk(5).values
        """,
        "nearest",
        {
            "chunks": [
                ("similarity = unit @ unit.T\n", ""),
                ("similarity.topk(5).values", "torch.cat([(p @ unit.T).topk(5).values for p in unit.split({rows})])"),
            ]
        },
        r"3,000 × 3,000",
    ),
    Cell(
        "attention written by hand, on one long sequence",
        10,
        "qkv, x = nn.Linear(32, 96), torch.randn(1, 640, 32)",
        """
        def attend(x):
            q, k, v = qkv(x).view(1, -1, 3, 4, 8).permute(2, 0, 3, 1, 4)
            return (q @ k.transpose(-2, -1) / 8**0.5).softmax(-1) @ v
        attend(x).square().mean().backward()
        """,
        "qkv.weight.grad",
        {
            "attention": [
                ("(q @ k.transpose(-2, -1) / 8**0.5).softmax(-1) @ v", "F.scaled_dot_product_attention(q, k, v)")
            ]
        },
        r"640 × 640",
    ),
    Cell(
        "NumPy's float64, mended with .double()",
        12,
        "table = np.random.default_rng(0).normal(size=(2048, 64))\nmodel = mlp(64, 192, 192, 1)",
        """
        x = torch.from_numpy(table)
        model = model.double()
        loss = model(x).square().mean()
        loss.backward()
        """,
        "model[0][0].weight.grad.float()",
        {"float64": [("(table)", "(table.astype(np.float32))"), ("model.double()", "model")]},
    ),
    Cell(
        "distilling from a teacher whose output is only detached",
        9,
        """
        teacher, student, data = mlp(32, *[256] * 5, 10).eval(), mlp(32, 32, 10), torch.randn(3, 768, 32)
        opt = torch.optim.Adam(student.parameters())
        """,
        """
        for xb in data:
            targets = teacher(xb)
            loss = F.mse_loss(student(xb), targets.detach())
            opt.zero_grad()
            loss.backward()
            opt.step()
        """,
        "weights(student)",
        {"no_grad": [("targets = ", "with torch.no_grad(): targets = ")]},
        r"targets = teacher",
    ),
    Cell(
        "a metric that is logged with its graph",
        8,
        "model, data = nn.Linear(16, 256), torch.randn(30, 256, 16)\nopt = torch.optim.SGD(model.parameters(), 0.1)",
        """
        history = {"loss": [], "entropy": []}
        for xb in data:
            logits = model(xb)
            loss = F.cross_entropy(logits, xb.argmax(1))
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            history["loss"].append(loss.item())
            history["entropy"].append(entropy)
        """,
        "torch.tensor([float(each.detach() if torch.is_tensor(each) else each) for each in history['entropy']])",
        {"kept losses": [("append(entropy)", "append(entropy.item())")]},
        r"append\(entropy\).*`history\['entropy'\]` keeps",
    ),
    Cell(
        "a GAN with retain_graph=True on both losses, which it logs",
        10,
        """
        maker, critic, real = mlp(16, 256, 32), mlp(32, 256, 1), torch.randn(16, 256, 32)
        noise = torch.randn(16, 256, 16)
        for_maker, for_critic = (torch.optim.SGD(each.parameters(), 0.01) for each in (maker, critic))
        """,
        """
        log = []
        for z, xb in zip(noise, real):
            fake = maker(z)
            critic_loss = critic(fake.detach()).mean() - critic(xb).mean()
            for_critic.zero_grad()
            critic_loss.backward(retain_graph=True)
            for_critic.step()
            maker_loss = -critic(fake).mean()
            for_maker.zero_grad()
            maker_loss.backward(retain_graph=True)
            for_maker.step()
            log.append((critic_loss, maker_loss))
        """,
        "weights(maker)",
        {"retain_graph": [("retain_graph=True", "")]},
        r"`log` keeps",
    ),
    Cell(
        "a segmentation network with too many pictures at once",
        16,
        """
        def convolution(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())
        class UNet(nn.Module):
            def __init__(self):
                super().__init__()
                self.down, self.middle, self.up = convolution(3, 16), convolution(16, 16), nn.Conv2d(32, 4, 1)
            def forward(self, x):
                skip = self.down(x)
                low = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
                return self.up(torch.cat([skip, low], 1))
        model, images, masks = UNet(), torch.randn(24, 3, 64, 64), torch.randint(4, (24, 64, 64))
        opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        """,
        """
        for epoch in range(2):
            opt.zero_grad()
            F.cross_entropy(model(images), masks).backward()
            opt.step()
        """,
        "weights(model)",
        {
            "micro-batch": [
                ("F.cross_entropy(", "for x, y in zip(images.split({rows}), masks.split({rows})): (F.cross_entropy("),
                ("model(images), masks)", "model(x), y) * len(x) / 24)"),
            ]
        },
        r"batch of 24 ",
    ),
    Cell(
        "one long document and a large vocabulary",
        16,
        "embed, head, ids = nn.Embedding(5000, 16), nn.Linear(16, 5000), torch.randint(5000, (1, 513))",
        """
        hidden = embed(ids[:, :-1])
        loss = F.cross_entropy(head(hidden).flatten(0, 1), ids[0, 1:])
        loss.backward()
        """,
        "head.weight.grad",
        {
            "logits": [
                (
                    "loss = F.cross_entropy(head(hidden).flatten(0, 1), ids[0, 1:])",
                    "score = lambda h, y: F.cross_entropy(head(h), y, reduction='sum') / 512\n"
                    "pairs = zip(hidden[0].split({rows}), ids[0, 1:].split({rows}))\n"
                    "loss = sum(checkpoint(score, *pair, use_reentrant=False) for pair in pairs)",
                )
            ]
        },
        r"5,000 scores",
    ),
    Cell(
        "a dice score by one-hot labels",
        10,
        "predicted, truth = torch.randint(40, (2, 16, 64, 64))",
        """
        a, b = F.one_hot(predicted, 40).float(), F.one_hot(truth, 40).float()
        overlap = (a * b).sum((1, 2))
        """,
        "overlap",
        {
            "chunks": [
                ("a, b = F.one_hot(predicted, 40).float(), F.one_hot(truth, 40).float()\n", ""),
                (
                    "(a * b).sum((1, 2))",
                    "torch.cat([(F.one_hot(p, 40).float() * F.one_hot(t, 40).float()).sum((1, 2))"
                    " for p, t in zip(predicted.split({rows}), truth.split({rows}))])",
                ),
            ]
        },
        r"16 × 64 × 64 × 40",
    ),
    Cell(
        "a wide model with Adam and a large batch, where no one change will do",
        19,
        "model, x = mlp(*[384] * 9), torch.randn(1024, 384)\nbefore = weights(model)",
        """
        opt = torch.optim.Adam(model.parameters())
        for step in range(2):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()
        """,
        "not weights(model).equal(before)",
        {
            "optimizer": [("Adam(", "Adafactor(")],
            "micro-batch": [("model(x).square().mean()", "for p in x.split({rows}): (model(p).square().sum() / 1024)")],
        },
        r"Make both changes",
    ),
]
