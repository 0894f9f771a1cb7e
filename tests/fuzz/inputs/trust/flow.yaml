# Comments, quotes and capitals.
{version: 1, log: {key: 'log.test+0f9ab058+AbMf/gXJsxqhMvHzCHcLEdkbXYC4+IHJwBG/9HJRB66/'}, accept: [Debug, "dataset"]}